"""The AMD backend of TileLang: HIP C++ without headers, built by hiprtc or clang and launched through hip-python."""
