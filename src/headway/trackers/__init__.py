"""Send metrics and completions to Weights & Biases, TensorBoard, SwanLab or MLflow."""
