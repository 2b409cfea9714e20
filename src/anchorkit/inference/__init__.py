"""Running a trained model: loading, prediction, evaluation and ONNX export."""
