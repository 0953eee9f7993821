"""The one cause of each faulty kernel, model-labelled from its source and not from `explain`.

Where a 16-bit intermediate can both round and overflow, the label is what its worst error is.
"""

# By the title that `explain` prints.
LABELS = {
    "a 16-bit accumulator": "accumulator",
    "intermediate overflow or underflow": "range",
    "cancellation": "cancellation",
    "truncation or double rounding": "rounding",
    "backward from a rounded output": "rounded_output",
    "a logic error that fp32 shares": "logic",
    "flushed subnormals": "flush",
    "dependence on layout or position": "layout",
    "non-determinism": "nondeterminism",
}
_BY_CAUSE = {
    "accumulator": """
        16-bit accumulator | 16-bit accumulator per lane | 16-bit partial sums per block
        16-bit accumulator on strided axes | 16-bit running product | 16-bit running sum
        16-bit softmax accumulator | 16-bit sum in the gradient | 16-bit bias gradient
        16-bit weight gradient | 16-bit split-K | 16-bit linear bias gradient | 16-bit pooling sum
        16-bit atomics
    """,
    "range": """
        saturating sum | 16-bit count | sum stored before dividing | gradient with a 16-bit count
        16-bit variance under the root | 16-bit squares | logsumexp without a shift
        softmax without a shift | 16-bit denominator | log of a 16-bit softmax
        squared before widening | 16-bit eps | product stored before alpha
        16-bit scores before the scale | exp over 1 + exp | log(1 + exp) | tanh by exponentials
        hypot by 16-bit squares | 16-bit loss sum | 16-bit counter
    """,
    "cancellation": """
        E[x²] - E[x]² | 16-bit mean in variance | E[x²] - E[x]² in layer_norm | exp - 1
        log of 1 + x | log of sigmoid
    """,
    "rounding": """
        truncated sum | truncated mean | index in 16 bits | 16-bit products | truncated gelu
        16-bit constant in exp2 | truncating cast | 16-bit step
    """,
    "rounded_output": "gradient from the rounded output",
    "logic": """
        dropped tail | padding counted | all zeros | zero gradient | gradient over n - 1
        n for n - 1 | variance gradient over n | product gradient by division | max loses NaN
        max starts at zero | whole gradient to every tie | lower median | nanmean counts the NaNs
        cumsum gradient not reversed | eps in the denominator | softmax gradient without its sum
        eps outside the root | no eps | unbiased layer_norm | gradient through constant statistics
        eps ignored | mask from the bottom right | mask of -10,000 | ten times the eps
        last term dropped from long dots | scale ignored | causal mask off by one
        tiles not rescaled | query gradient without the scale | query gradient without its sum
        interleaved rope | tanh-gelu for gelu | sigmoid-gelu for gelu | silu gradient without x
        relu loses NaN | round half up | remainder with the dividend's sign | repeats overwrite
        loss gradient not averaged | mse gradient without the 2
    """,
}

CAUSES = {
    name.strip(): cause
    for cause, names in _BY_CAUSE.items()
    for name in names.strip().replace("\n", "|").split("|")
}


def label_of(causes):
    """The label of the first cause that `explain` names."""
    return LABELS.get(causes[0].title, causes[0].title) if causes else "unknown"
