"""The chunked ops of fla-core, each against the reference that fla ships for it.

An adapter only reorders arguments and axes, asks for the final state, and casts a result to the
dtype that the kernel returns. The example is one full chunk of 64 tokens and a partial one.

The judge was tuned on gated_delta_rule, gla, simple_gla and delta_rule. The rest are held out.
"""

import torch
import torch.nn.functional as F

from published.examples import normal

TOKENS = 1, 70, 2  # batch, time, heads
ONE_HEAD = 1, 70, 1  # for the ops that cost most to interpret
WIDTH = 16


def _vectors(dtype, tokens=TOKENS):
    return normal(*tokens, WIDTH, dtype=dtype)


def _unit_vectors(dtype, tokens=TOKENS):
    return F.normalize(torch.randn(*tokens, WIDTH), dim=-1).to(dtype).requires_grad_()


def _log_decay(*shape, dtype):
    return F.logsigmoid(torch.randn(shape)).to(dtype).requires_grad_()


def _beta(dtype, tokens=TOKENS):
    return torch.randn(tokens).sigmoid().to(dtype).requires_grad_()


def _swapped(*tensors):
    """The tensors with time and heads exchanged, since some references put the heads first."""
    return [x.transpose(1, 2) for x in tensors]


# Tuned on


def fla_chunk_gated_delta_rule(dtype):
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.gated_delta_rule.naive import naive_recurrent_gated_delta_rule

    def kernel(q, k, v, g, beta):
        return chunk_gated_delta_rule(q, k, v, g, beta, output_final_state=True)

    def reference(q, k, v, g, beta):
        out, state = naive_recurrent_gated_delta_rule(q, k, v, beta, g, output_final_state=True)
        return out.to(v.dtype), state

    qkv = _unit_vectors(dtype), _unit_vectors(dtype), _vectors(dtype)
    return kernel, reference, (*qkv, _log_decay(*TOKENS, dtype=torch.float32), _beta(dtype))


def fla_chunk_gla(dtype):
    from fla.ops.gla import chunk_gla
    from fla.ops.gla.naive import naive_recurrent_gla

    return (
        lambda q, k, v, g: chunk_gla(q, k, v, g, output_final_state=True),
        lambda q, k, v, g: naive_recurrent_gla(q, k, v, g, output_final_state=True),
        (*(_vectors(dtype) for _ in "qkv"), _log_decay(*TOKENS, WIDTH, dtype=dtype)),
    )


def fla_chunk_simple_gla(dtype):
    from fla.ops.simple_gla import chunk_simple_gla
    from fla.ops.simple_gla.naive import naive_recurrent_simple_gla

    return (
        lambda q, k, v, g: chunk_simple_gla(q, k, v, g, output_final_state=True),
        lambda q, k, v, g: naive_recurrent_simple_gla(q, k, v, g, output_final_state=True),
        (*(_vectors(dtype) for _ in "qkv"), _log_decay(*TOKENS, dtype=torch.float32)),
    )


def fla_chunk_delta_rule(dtype):
    from fla.ops.delta_rule import chunk_delta_rule
    from fla.ops.delta_rule.naive import delta_rule_recurrence

    def kernel(q, k, v, beta):
        return chunk_delta_rule(q, k, v, beta, output_final_state=True)

    def reference(q, k, v, beta):
        out, state = delta_rule_recurrence(*_swapped(q, k, v, beta))
        return out.transpose(1, 2), state

    qkv = _unit_vectors(dtype), _unit_vectors(dtype), _vectors(dtype)
    return kernel, reference, (*qkv, _beta(dtype))


# Held out


def fla_chunk_retention(dtype):
    from fla.ops.retention import chunk_retention
    from fla.ops.retention.naive import naive_retention

    return (
        lambda q, k, v: chunk_retention(q, k, v)[0],  # the reference has no state
        lambda q, k, v: naive_retention(*_swapped(q, k, v)).transpose(1, 2),
        [_vectors(dtype) for _ in "qkv"],
    )


def fla_chunk_linear_attn(dtype):
    from fla.ops.linear_attn import chunk_linear_attn
    from fla.ops.linear_attn.naive import naive_recurrent_linear_attn

    return (
        lambda q, k, v: chunk_linear_attn(q, k, v, output_final_state=True, normalize=False),
        lambda q, k, v: naive_recurrent_linear_attn(q, k, v, output_final_state=True),
        [_vectors(dtype) for _ in "qkv"],
    )


def fla_chunk_kda(dtype):
    from fla.ops.kda import chunk_kda
    from fla.ops.kda.naive import naive_recurrent_kda

    qkv = *(_unit_vectors(dtype, ONE_HEAD) for _ in "qk"), _vectors(dtype, ONE_HEAD)
    return (
        lambda q, k, v, g, beta: chunk_kda(q, k, v, g, beta, output_final_state=True),
        lambda q, k, v, g, beta: naive_recurrent_kda(q, k, v, g, beta, output_final_state=True),
        (*qkv, _log_decay(*ONE_HEAD, WIDTH, dtype=torch.float32), _beta(dtype, ONE_HEAD)),
    )


def fla_chunk_rwkv6(dtype):
    from fla.ops.rwkv6 import chunk_rwkv6
    from fla.ops.rwkv6.recurrent_naive import naive_recurrent_rwkv6

    def kernel(r, k, v, w, u):
        return chunk_rwkv6(r, k, v, w, u, output_final_state=True)

    def reference(r, k, v, w, u):
        out, state = naive_recurrent_rwkv6(*_swapped(r, k, v, w), u, output_final_state=True)
        return out.transpose(1, 2), state

    rkv = [_vectors(dtype, ONE_HEAD) for _ in "rkv"]
    bonus = normal(ONE_HEAD[-1], WIDTH, dtype=dtype)
    return kernel, reference, (*rkv, _log_decay(*ONE_HEAD, WIDTH, dtype=dtype), bonus)


def fla_chunk_comba(dtype):
    from fla.ops.comba import chunk_comba
    from fla.ops.comba.naive import naive_recurrent_comba

    def kernel(q, k, v, p, g, beta):
        return chunk_comba(q, k, v, p, g, beta, output_final_state=True)

    def reference(q, k, v, p, g, beta):
        out, state = naive_recurrent_comba(q, k, v, p, beta, g, output_final_state=True)
        return out.to(v.dtype), state

    qkvp = _unit_vectors(dtype), _unit_vectors(dtype), _vectors(dtype), _unit_vectors(dtype)
    return kernel, reference, (*qkvp, _log_decay(*TOKENS, dtype=torch.float32), _beta(dtype))


def fla_chunk_hgrn(dtype):
    from fla.ops.hgrn import chunk_hgrn
    from fla.ops.hgrn.naive import naive_recurrent_hgrn

    shape = 1, 140, WIDTH  # its chunks have 128 tokens
    return (
        lambda x, g: chunk_hgrn(x, g, output_final_state=True),
        lambda x, g: naive_recurrent_hgrn(x, g, output_final_state=True),
        (normal(*shape, dtype=dtype), _log_decay(*shape, dtype=dtype)),
    )
