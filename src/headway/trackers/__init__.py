"""Send metrics and completions to Weights & Biases, TensorBoard or SwanLab."""
