"""The OpInfo operators that the sweep treats specially, each with its cause."""

# Random or uninitialized: only shapes and dtypes are compared.
_RANDOM_LAYERS = """dropout dropout2d dropout3d alpha_dropout feature_alpha_dropout rrelu
    multi_head_attention_forward fractional_max_pool2d fractional_max_pool3d"""
NONDETERMINISTIC = {
    *"empty empty_like empty_permuted empty_strided new_empty new_empty_strided resize_ resize_as_".split(),
    *"bernoulli cauchy exponential geometric log_normal multinomial normal uniform".split(),
    *"rand_like randint randint_like randn randn_like pca_lowrank svd_lowrank".split(),
    *(f"nn.functional.{name}" for name in _RANDOM_LAYERS.split()),
}

# Only the first result is compared. The others are statistics for the backward pass, to which the emulator's CPU
# kernels give another dtype or shape than PyTorch specifies for accelerators.
WITH_SAVED_STATISTICS = {
    "native_layer_norm",
    "native_batch_norm",
    "_native_batch_norm_legit",
    "_batch_norm_with_update",
}

# Equal elements may come in any order, so their inputs are made distinct.
UNSPECIFIED_TIE_ORDER = {"topk"}

# Compared with eager under PyTorch's own tolerances, which have an absolute term. Maps each name to the cause.
ABSOLUTE_TOLERANCE = {
    "nn.functional.soft_margin_loss": "PyTorch decomposes the gradient as `sigmoid(x) - 1`, which cancels",
    "nn.functional.normalize": "a scalar's gradient is 0, as the difference of two terms with the rounding of `pow`",
}

# Expected failures. Maps each name to the cause.
NOT_COMPILED = {}
