import hashlib
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest

from tests.varieties import SERVING, varied
from tuner.runtime import PackedWeight, compress, pack, pack_fp4, pack_gptq, pack_lossless

torch = pytest.importorskip("torch")
from tests.gpu.numpy_weights import Packed, nearest  # noqa: E402
from tuner.runtime._request import TORCH_DTYPES  # noqa: E402

PACKED = [name for name, kind in SERVING.items() if "weights" in kind]
CODES = torch.arange(4 * 256).reshape(4, 256) * 7 % 16
SCALES = torch.tensor([[0.5, 2], [1, -0.25], [3, 0], [0.125, 8]], dtype=torch.float16)
ZEROS = torch.tensor([[0, 15], [8, 1], [7, 7], [3, 12]])


@pytest.mark.parametrize("name", PACKED)
def test_the_bytes_are_those_that_the_docs_describe_and_unpack_to_the_same_weight(name):
    problem = varied(name, (1, 21, 300))
    made = Packed(problem, np.random.default_rng(1))
    if problem.weights == "2:4":
        weight = compress(torch.tensor(made.dense).to(TORCH_DTYPES[problem.dtype]))
    elif problem.is_bf12:
        weight = pack_lossless(torch.tensor(made.dense).bfloat16())
    elif problem.is_fp4:
        codes, scales = torch.tensor(made.codes[:, ::2] + 16 * made.codes[:, 1::2]).byte(), torch.tensor(made.scales)
        parts = (scales.view(torch.float8_e4m3fn), made.factors) if problem.weights == "nvfp4" else (scales,)
        weight, made.dense = pack_fp4(codes, *parts, dtype=problem.dtype), nearest(made.dense, problem.dtype)
    else:
        bits, codes = problem.packing.code_bits, torch.tensor(made.codes)
        zeros = torch.tensor(made.zeros) if problem.zero_points else None
        if zeros is None:
            codes = codes.view(torch.float8_e4m3fn) if problem.weights == "e4m3" else codes - 2 ** (bits - 1)
        weight = pack(codes, torch.tensor(made.scales), zeros, bits=bits, dtype=problem.dtype)
    assert np.array_equal(weight.data.numpy(), made.data)
    assert np.array_equal(weight.unpack().double().numpy(), made.dense)
    assert (weight.shape, weight.options["weights"]) == (made.dense.shape, problem.weights)


def test_version_1_never_changes():
    sparse = (CODES + 1).half() * (CODES % 4 % 3 == 0)
    weights = (
        pack(CODES, SCALES, ZEROS),
        pack(CODES - 8, SCALES, dtype="int8"),
        pack(CODES, SCALES, bits=8),
        compress(sparse),
    )
    assert hashlib.sha256(torch.cat([w.data for w in weights]).numpy().tobytes()).hexdigest()[:16] == "5f54f6c660952e24"


def test_signed_and_unsigned_codes_with_zero_points_are_one_weight():
    assert torch.equal(pack(CODES - 8, SCALES, ZEROS - 8).data, pack(CODES.byte(), SCALES, ZEROS.byte()).data)


@pytest.mark.parametrize(
    ("k", "groups", "stated", "stored"), [(512, 1, None, 128), (96, 1, None, 32), (192, 2, 96, 32)]
)
def test_the_scales_of_a_longer_group_are_repeated(k, groups, stated, stored):
    codes, scales = torch.randint(-128, 128, (3, k)), 2.0 ** torch.randint(-5, 5, (3, groups))
    weight = pack(codes, scales.squeeze(1), bits=8, group_size=stated)
    assert weight.options == {"dtype": "bf16", "weights": "int8", "group_size": stored, "zero_points": False}
    assert torch.equal(weight.unpack().float(), codes * scales.repeat_interleave(k // groups, 1))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"group_size": 96}, ValueError, "group size 96 does not divide K, which is 256"),
        ({"group_size": 64}, ValueError, r"scales must be \[4, 4\]"),
        ({"scales": SCALES.t()}, ValueError, r"scales is \[2, 4\]"),
        ({"scales": torch.ones(4, 3)}, ValueError, "where the groups divide K"),
        ({"scales": torch.ones(4, 16), "zero_points": None}, ValueError, "groups are 16 long"),
        ({"codes": CODES[:, :192]}, ValueError, "pass group_size=96"),
        ({"zero_points": ZEROS[:, :1]}, ValueError, r"must be \[4, 2\]"),
        ({"zero_points": ZEROS + 1}, ValueError, r"zero_points\[0, 1\] is 16"),
        ({"zero_points": None}, ValueError, r"codes\[0, 2\] is 14, outside -8 to 7"),
        ({"zero_points": ZEROS.half()}, TypeError, "Give integers"),
        ({"scales": SCALES / 0}, ValueError, r"scales\[0, 0\] is inf"),
        ({"scales": SCALES.float() * 1e-9, "dtype": "fp16"}, ValueError, "fp16 scales run from 6e-08"),
        ({"scales": SCALES.float() * 1e9}, ValueError, "bf16 scales run from"),
        ({"scales": SCALES.tolist()}, TypeError, "scales is a list"),
        ({"codes": CODES.float()}, TypeError, "Give integers"),
        ({"codes": CODES[0]}, ValueError, r"must be \[N, K\]"),
        (
            {"codes": CODES[:0], "scales": SCALES[:0], "zero_points": None, "group_size": 64},
            ValueError,
            r"scales is \[0",
        ),
        ({"codes": CODES.to(torch.float8_e4m3fn)}, ValueError, "Zero points are for integer"),
        ({"codes": (CODES * torch.nan).to(torch.float8_e4m3fn), "zero_points": None}, ValueError, "is NaN"),
        ({"bits": 3}, ValueError, "3 bits"),
        ({"bits": 8, "dtype": "int8"}, ValueError, "int8 weights take no int8 activations"),
        ({"dtype": torch.float32}, ValueError, "no fp32 activations"),
    ],
)
def test_parts_that_do_not_agree_are_named(change, error, words):
    with pytest.raises(error, match=words):
        pack(**{"codes": CODES, "scales": SCALES, "zero_points": ZEROS} | change)


NIBBLES = (torch.arange(2 * 32).view(2, 32) * 37).byte()
EXPONENTS, SMALL_SCALES = torch.tensor([[120, 0], [127, 131]]).byte(), torch.ones(2, 4).to(torch.float8_e4m3fn)


def test_every_nvfp4_scale_is_kept_exactly_even_zero():
    scales = torch.arange(127).repeat(2).byte().view(1, -1).view(torch.float8_e4m3fn)
    sixes = torch.full((1, 8 * 254), 0x77, dtype=torch.uint8)
    for dtype in ("bf16", "fp16"):
        assert torch.equal(pack_fp4(sixes, scales, dtype=dtype).unpack()[:, ::16].float(), 6 * scales.float())


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"scales": EXPONENTS.half()}, TypeError, "uint8 exponents for MXFP4"),
        ({"scales": EXPONENTS[:, :1]}, ValueError, r"must be \[N, K/2\] and \[N, K/32\]"),
        ({"codes": NIBBLES[:, :16], "scales": EXPONENTS[:, :1]}, ValueError, "mxfp4 needs 64 to divide K"),
        ({"scales": EXPONENTS | 255}, ValueError, r"scales\[0, 0\] is nan"),
        ({"dtype": "fp16"}, ValueError, r"scales\[0, 1\] is .* for fp16 run from 6e-08"),
        ({"dtype": "int8"}, ValueError, "take no int8 activations"),
        ({"factor": 2}, ValueError, "MXFP4 has no factor"),
        ({"scales": (-SMALL_SCALES.float()).to(SMALL_SCALES)}, ValueError, r"scales\[0, 0\] is -1"),
        ({"scales": SMALL_SCALES, "factor": [1, 2, 3]}, ValueError, "factor has 3 values"),
        ({"scales": SMALL_SCALES, "factor": torch.inf}, ValueError, "must be finite"),
    ],
)
def test_4_bit_floats_that_cannot_be_packed_are_named(change, error, words):
    with pytest.raises(error, match=words):
        pack_fp4(**{"codes": NIBBLES, "scales": EXPONENTS} | change)


def edited(data, offset, number):
    data = data.clone()
    data[offset : offset + 4] = torch.tensor(list(struct.pack("<I", number)))
    return data


def test_saved_bytes_open_again_unless_they_are_of_another_version_or_damaged(tmp_path):
    weight = pack(CODES, SCALES, ZEROS)
    torch.save(weight.data, tmp_path / "weight.pt")
    assert torch.equal(PackedWeight(torch.load(tmp_path / "weight.pt")).unpack(), weight.unpack())
    assert PackedWeight(torch.cat([weight.data[:1], weight.data])[1:]).data.data_ptr() % 16 == 0
    for data, words in (
        (edited(weight.data, 8, 3), "packed in format version 3, and this gemm-tuner reads up to 2"),
        (weight.data[:-2], "its header calls for 832"),
        (weight.data[1:], "not a packed weight"),
        (edited(weight.data, 24, 9), "damaged"),
        (edited(weight.data, 28, 0), "damaged"),
        (edited(weight.data, 28, 48), "groups of 48"),
    ):
        with pytest.raises(ValueError, match=words):
            PackedWeight(data)
    with pytest.raises(TypeError, match="use pack"):
        PackedWeight(CODES)


def gptq_layer(bits=4, form="gptq", symmetric=False):
    """As GPTQModel wrote it, with many zero points of 0, and its weight. See scripts/record_gptq.py."""
    with np.load(Path(__file__).parent / "recorded/gptqmodel.npz") as recorded:
        tensors = {
            name.split()[-1]: torch.tensor(recorded[name])
            for name in recorded
            if name.startswith(f"{bits} {symmetric}")
        }
    return {name: tensors[name] for name in ("qweight", "scales", "g_idx")} | {"qzeros": tensors[form]}, tensors[
        "weight"
    ]


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("form", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_gptq_layer_keeps_the_weight_that_its_writer_gave_it(bits, form, symmetric):
    layer, dense = gptq_layer(bits, form, symmetric)
    for change in ({}, {"g_idx": None}, {"group_size": 64}):
        weight = pack_gptq(**layer | change, bits=bits, checkpoint_format=form)
        assert torch.equal(weight.unpack(), dense)
        assert (weight.options["zero_points"], weight.options["group_size"]) == (not symmetric, 64)


@pytest.mark.parametrize("own_groups_only", [False, True])
@pytest.mark.parametrize(("start", "stop", "size"), [(0, 128, 64), (128, 256, 64), (96, 192, 32), (192, 224, 32)])
def test_a_ranks_part_of_k_packs_even_if_it_cuts_a_group(start, stop, size, own_groups_only):
    layer, dense = gptq_layer()
    groups = slice(start // 64, -(-stop // 64)) if own_groups_only else slice(None)
    part = layer["qweight"][start // 8 : stop // 8], layer["scales"][groups], layer["qzeros"][groups]
    for stated in (None, 64):
        weight = pack_gptq(*part, layer["g_idx"][start:stop], group_size=stated)
        assert torch.equal(weight.unpack(), dense[:, start:stop])
        assert weight.options["group_size"] == size


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"g_idx": torch.arange(256) % 4}, r"Activation reordering \(desc_act\) is not supported: g_idx\[4\]"),
        ({"g_idx": torch.arange(256) // 80}, "groups are 16 long"),
        ({"g_idx": torch.arange(256) // 32}, "groups 0 to 7, and scales has 4 rows"),
        ({"group_size": 128}, "g_idx has groups of 64, and group_size is 128"),
        ({"bits": 8}, r"must be \[K/4, N\]"),
        ({"qweight": torch.zeros(256, 4, dtype=torch.int32)}, "AWQ's layout"),
        ({"checkpoint_format": "marlin"}, "'marlin' is not read"),
    ],
)
def test_a_gptq_layer_that_cannot_be_packed_is_refused_by_name(change, words):
    with pytest.raises(ValueError, match=words):
        pack_gptq(**gptq_layer()[0] | change)


def test_blocks_of_rows_give_the_same_bytes_and_name_the_same_faults(monkeypatch):
    sparse, (layer, _) = (CODES + 1).half() * (CODES % 4 % 3 == 0), gptq_layer()

    def weights():
        made = pack(CODES, SCALES, ZEROS), compress(sparse), pack_gptq(**layer)
        return [tensor for weight in made for tensor in (weight.data, weight.unpack())]

    whole = weights()
    monkeypatch.setattr("tuner.runtime._codes._BLOCK_ELEMENTS", 3 * 256)
    assert all(map(torch.equal, weights(), whole))
    with pytest.raises(ValueError, match=r"codes\[3, 0\] is 99"):
        pack(CODES.index_fill(0, torch.tensor(3), 99), SCALES, ZEROS)
    with pytest.raises(ValueError, match="row 3, columns 0 to 3"):
        compress(sparse.index_fill(0, torch.tensor(3), 1))


def test_every_pattern_of_two_or_fewer_survives_compression():
    patterns = [[(mask >> place & 1) * (place + 1) for place in range(4)] for mask in range(16) if mask.bit_count() < 3]
    weight = torch.tensor(patterns, dtype=torch.bfloat16).repeat(1, 4)
    packed = compress(weight)
    assert torch.equal(packed.unpack(), weight)
    nibbles = (packed.data[-32:].view(torch.int16)[:11] ^ 0x4444) & 15
    assert (nibbles % 4 < nibbles // 4).all()


def test_compression_names_the_first_place_that_is_not_two_in_four():
    weight = torch.zeros(8, 32, dtype=torch.float16)
    weight[5, 21:24] = weight[6, :4] = torch.nan
    with pytest.raises(ValueError, match="row 5, columns 20 to 23, which hold 3 values"):
        compress(weight)
    with pytest.raises(ValueError, match="Pad K to 32"):
        compress(weight[:, :20])
    with pytest.raises(TypeError, match="float32"):
        compress(weight.float())


def test_a_weight_pickles_as_its_bytes_and_an_earlier_releases_pickle_opens(table):
    weight = pack(torch.ones(8, 32, dtype=torch.int8), torch.ones(8, dtype=torch.bfloat16))
    assert b"_core" not in pickle.dumps(weight)
    state = {name: vars(weight)[name] for name in ("_data", "_packing", "_spelling")}
    del vars(state["_packing"])["corrections"]
    earlier = pickle.dumps(state, 0).replace(b"tuner._core.packing", b"tuner._packing")
    reopened = PackedWeight.__new__(PackedWeight)
    vars(reopened).update(pickle.loads(earlier))
    for copy in (reopened, pickle.loads(pickle.dumps(weight))):
        assert torch.equal(copy.unpack(), weight.unpack())
        assert table.linear(torch.ones(32).bfloat16(), copy).tolist() == [32] * 8
