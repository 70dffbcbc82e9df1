"""Has the compiler check a kernel's parameters against the arguments of its TOML file. The driver checks neither."""

import json
from collections.abc import Iterator

from tuner._core.problem import Problem
from tuner._kernels.own.definition import EXTRAS, Definition
from tuner._kernels.own.expressions import Values
from tuner._kernels.own.launching import FLOATS, arguments_of

_TRAITS = """
namespace gemm_tuner {
template <class T> constexpr char kind = sizeof(T) == 128 ? 'm' : sizeof(T) == 8 ? 'l' : sizeof(T) == 4 ? 'i' : 0;
template <class T> constexpr char kind<T*> = 'p';
template <> constexpr char kind<float> = 'f';
template <> constexpr char kind<double> = 0;
template <class Function> struct Parameters;
template <class... P> struct Parameters<void(P...)> {
  static constexpr int COUNT = sizeof...(P);
  static constexpr char KINDS[] = {kind<P>..., 0};
};
}"""
_KINDS = {
    "pointer": ("p", "a pointer"),
    "tensor_map": ("m", "a tensor map"),
    "float": ("f", "a float"),
    "i32": ("i", "an int. For a 64-bit one, write i64(...) around the argument"),
    "i64": ("l", "a 64-bit integer"),
}


def checks(definition: Definition, values: Values, problem: Problem) -> Iterator[str]:
    """Yields the lines that follow the kernel's own source."""
    yield from _TRAITS.split("\n")
    for launch in definition.launches:
        parameters = f"gemm_tuner::Parameters<decltype({launch.entry})>"
        passed = [(x, made) for x in launch.arguments for made in arguments_of(definition, x, values, problem)]
        message = f"{launch.entry} must have {len(passed)} parameters, one for each of the launch's arguments"
        yield _assertion(f"{parameters}::COUNT == {len(passed)}", message)
        for index, ((formula, _), made) in enumerate(passed):
            if formula.node != EXTRAS:
                letter, wanted = _KINDS["float" if formula.node in FLOATS else made.type]
                message = f"parameter {index + 1} of {launch.entry} is given {formula.text[:40]}, and must be {wanted}"
                yield _assertion(f"{parameters}::KINDS[{index}] == '{letter}'", message)


def _assertion(condition: str, message: str) -> str:
    return f"static_assert({condition}, {json.dumps(message.encode('ascii', 'replace').decode())});"
