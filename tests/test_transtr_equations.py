"""TranSTR against a literal float64 reading of the paper, one example at a time, unpadded."""

import math

import pytest
import torch
from torch import nn

from stvqa.data.examples import FeatureInfo
from stvqa.layers.attention import AttentionBlock, Sizes
from stvqa.transtr.model import TranSTRBackbone, TranSTRConfig
from stvqa.transtr.rationalization import Rationalizer, Selection, Selector
from stvqa.transtr.reasoning import Aggregator, Fusion
from stvqa.videoqa.backbone import Video
from stvqa.videoqa.decoder import ChoiceDecoder, OpenDecoder

D, SIZES = 8, Sizes(8, heads=2, feed_forward=12)
close = torch.testing.assert_close


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def ones(*shape):
    return torch.ones(*shape, dtype=torch.bool)


def randomised(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.4)
    return module.double().eval()


def attention(layer, queries, keys, values):
    q, k, v, size = layer.query(queries), layer.key(keys), layer.value(values), D // 2
    heads = [slice(0, size), slice(size, D)]
    maps = [(q[:, h] @ k[:, h].T / math.sqrt(size)).softmax(1) for h in heads]
    mixed = torch.cat([z @ v[:, h] for z, h in zip(maps, heads, strict=True)], 1)
    return layer.out(mixed), sum(maps) / 2


def positions(n):
    def code(i, j):
        return (math.sin, math.cos)[j % 2](2 * math.pi * i / n / 10000 ** (2 * (j // 2) / D))

    return torch.tensor([[code(i + 1, j) for j in range(D)] for i in range(n)], dtype=torch.float64)


def equations_1_to_3(block, f, q, k, p=0):
    f = attention(block.self_attn, f + p, f + p, f)[0] + f
    found, z = attention(block.cross_attn, f + p, q, q)
    pairs = sorted((-z[t, w].item(), t) for t in range(len(f)) for w in range(len(q)))
    kept = sorted({t for _, t in pairs[:k]})
    return (found + f)[kept], kept


def equation_4(block, f, o):
    return attention(block.cross_attn, f[None], o, o)[0][0] + f


def equation_5(block, f, q):
    x = torch.cat([f, q])
    placed = x + positions(len(x))
    x = block.self_attn_norm(x + attention(block.self_attn, placed, placed, x)[0])
    return block.ffn_norm(x + block.ffn[3](block.ffn[0](x).relu()))


def equation_6(block, u, m):
    u = block.self_attn_norm(u + attention(block.self_attn, u, u, u)[0])
    u = block.cross_attn_norm(u + attention(block.cross_attn, u, m, m)[0])
    return block.ffn_norm(u + block.ffn[3](block.ffn[0](u).relu()))


def everything(tokens):
    weights = torch.ones(tokens.shape[:2], dtype=torch.float64)
    return Selection(tokens, weights, weights, None, weights)


@pytest.mark.parametrize("k", [1, 4, 9, 100])
def test_equations_1_to_3(k):
    module, f, q = randomised(Rationalizer(SIZES, k, Selector())), randn(6, D), randn(4, D)
    ours = module(f[None], ones(1, 6), q[None], ones(1, 4))
    expected, kept = equations_1_to_3(module.block, f, q, k)
    close(ours.tokens[ours.new > 0], expected)
    assert ours.slots.argmax(-1)[ours.new > 0].tolist() == kept
    assert ours.weights.sum().item() == pytest.approx(len(kept))


def test_equation_4():
    module, f, o = randomised(Aggregator(SIZES)), randn(3, D), randn(3, 5, D)
    expected = torch.stack([equation_4(module.block, *pair) for pair in zip(f, o, strict=True)])
    close(module(everything(f[None]), everything(o))[0], expected)


def test_the_alternatives_to_equation_4():
    video, f, o = randomised(Aggregator(SIZES, "video")), randn(3, D), randn(3, 5, D)
    inputs = everything(f[None]), everything(o)
    expected = torch.stack([equation_4(video.block, each, o.flatten(0, 1)) for each in f])
    close(video(*inputs)[0], expected)
    close(Aggregator(SIZES, "mean")(*inputs)[0], f + o.mean(1))


def test_equation_5():
    module, f, q = randomised(Fusion(SIZES)), randn(3, D), randn(4, D)
    close(module(everything(f[None]), q[None], ones(1, 4))[0][0], equation_5(module.block, f, q))


def test_equations_6_and_7():
    module, u, m = randomised(ChoiceDecoder(SIZES)), randn(5, D), randn(7, D)
    expected = module.linear(equation_6(module.block, u, m))[:, 0]
    close(module(u[None], ones(1, 5), m[None], ones(1, 7))[0], expected)


@pytest.mark.parametrize("learned", [True, False])
def test_equation_8(learned):
    module, question, m = randomised(OpenDecoder(SIZES, 11, learned)), randn(1, D), randn(7, D)
    query = module.query[None] if learned else question
    close(module(question, m[None], ones(1, 7)), module.linear(equation_6(module.block, query, m)))


def test_a_full_block_is_pytorchs_decoder_layer():
    ours = randomised(AttentionBlock(SIZES, self_attn=True, cross_attn=True, ffn=True))
    theirs = nn.TransformerDecoderLayer(D, 2, 12, batch_first=True, dtype=torch.float64).eval()
    for mine, other in [
        (ours.self_attn, theirs.self_attn),
        (ours.cross_attn, theirs.multihead_attn),
    ]:
        other.in_proj_weight.data = torch.cat(
            [x.weight for x in (mine.query, mine.key, mine.value)]
        )
        other.in_proj_bias.data = torch.cat([x.bias for x in (mine.query, mine.key, mine.value)])
        other.out_proj = mine.out
    theirs.linear1, theirs.linear2 = ours.ffn[0], ours.ffn[3]
    theirs.norm1, theirs.norm2, theirs.norm3 = (
        ours.self_attn_norm,
        ours.cross_attn_norm,
        ours.ffn_norm,
    )
    x, memory = randn(2, 3, D), randn(2, 5, D)
    close(ours(x, memory=memory)[0], theirs(x, memory))


def test_the_whole_backbone_with_repeated_picks():
    config = TranSTRConfig(D, 2, 12, k_frames=7, k_objects=5)  # more picks than tokens
    model = randomised(TranSTRBackbone(config, FeatureInfo(6, 3, 4, 5)))
    frames, objects, boxes, q = randn(6, 3), randn(6, 4, 5), randn(6, 4, 4), randn(4, D)
    video = Video.of(frames[None], objects[None], boxes[None])
    memory, weights, rationale, *_ = model(video, q[None], ones(1, 4))

    f = model.frame_projection(frames)
    f, kept = equations_1_to_3(model.temporal.block, f, q, 7, positions(6))
    encoder, enriched = model.object_encoder, []
    for frame, t in zip(f, kept, strict=True):
        x1, y1, x2, y2 = boxes[t].T
        box = torch.stack([x1, y1, x2, y2, (x2 - x1) * (y2 - y1)], 1)
        o = encoder.finish(encoder.feature(objects[t]) + encoder.box(box))
        o, chosen = equations_1_to_3(model.spatial.block, o, q, 5)
        assert rationale.objects[0, t].nonzero()[:, 0].tolist() == chosen
        enriched.append(equation_4(model.aggregate.block, frame, o))
    m = equation_5(model.fuse.block, torch.stack(enriched), q)

    assert rationale.frames[0].nonzero()[:, 0].tolist() == kept
    decoder, u = randomised(ChoiceDecoder(SIZES)), randn(5, D)
    expected = decoder.linear(equation_6(decoder.block, u, m))[:, 0]
    close(decoder(u[None], ones(1, 5), memory, weights)[0], expected)
