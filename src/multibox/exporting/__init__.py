"""Export of networks to ONNX, LiteRT and NCNN files, which run without PyTorch."""
