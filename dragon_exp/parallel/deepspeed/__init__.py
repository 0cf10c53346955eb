"""The layouts that DeepSpeed runs: ZeRO and its 1F1B pipeline."""
