model=hf: [model.architecture=llama]
