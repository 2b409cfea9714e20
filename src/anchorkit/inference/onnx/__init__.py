"""A detector as one ONNX graph, with its decoding and NMS."""
