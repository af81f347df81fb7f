"""torch's aten ops, by name, sorted by how they round."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These only move values or make constants, and so round nothing.
MOVES = _names("""
    _to_copy copy clone cat stack index index_select gather scatter index_put _index_put_impl
    index_copy index_fill masked_fill masked_scatter masked_select where repeat repeat_interleave
    flip roll tril triu constant_pad_nd embedding _unsafe_view lift_fresh fill zero slice_scatter
    select_scatter nan_to_num zeros ones full zeros_like ones_like full_like new_zeros new_ones
    new_full scalar_tensor arange eye neg
""")
# These choose among values by looking at them, which rounds nothing either.
CHOICES = _names("""
    abs sign sgn clamp clamp_min clamp_max maximum minimum fmax fmin max min amax amin aminmax
    relu hardtanh round floor ceil trunc copysign frexp topk sort kthvalue median cummax
""")
# Among equal values, these may choose any.
UNORDERED_TIES = _names("topk sort kthvalue median")
EMPTIES = _names("empty empty_like empty_strided new_empty new_empty_strided")
CASTS = _names("_to_copy copy")

MATRIX_PRODUCTS = _names("mm bmm addmm baddbmm")
DOTS = MATRIX_PRODUCTS | _names("mv addmv dot convolution _scaled_mm")
# Their first argument is added to the product of the next two.
DOTS_WITH_BIAS = _names("addmm baddbmm addmv")

# These are commonly computed from one another, as in tanh(x) = 2 sigmoid(2x) - 1, which errs by a
# rounding of 1, or of x, however small the result.
ERR_NEAR_ONE = _names("tanh erf erfc sigmoid sin cos log log2 log1p expm1 softplus elu")
ERR_NEAR_INPUT = _names("gelu silu mish")
# These may be computed as exp(x - logsumexp(x)), which errs by a rounding of x even at the maximum.
BY_LOG_SUM = _names("_softmax _safe_softmax _log_softmax")


def name_of(func: object) -> str:
    """The same for an op, each of its overloads, and its in-place form."""
    return str(func.overloadpacket.__name__).removesuffix("_")  # type: ignore[attr-defined]


def reads_only_shapes(name: str) -> bool:
    """Whether an op looks at none of the values of its tensors."""
    return name in EMPTIES or name.endswith("_like") or name.startswith("new_")
