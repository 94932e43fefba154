"""What a generated module imports to compile, launch and autotune its kernels."""
