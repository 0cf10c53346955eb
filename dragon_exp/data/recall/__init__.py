"""`data=recall`: generated multi-query associative recall (Arora et al., arXiv 2312.04927)."""
