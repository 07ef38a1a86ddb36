"""ONNX files, interpreted with torch operators and proved against onnxruntime."""
