"""The NVIDIA backend of TileLang: CUDA C++ with inline PTX, built by NVRTC and launched through cuda-python."""
