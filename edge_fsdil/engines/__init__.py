"""TensorRT, OpenVINO, ONNX Runtime and PyTorch behind one interface, with the build cache and the parity check."""
