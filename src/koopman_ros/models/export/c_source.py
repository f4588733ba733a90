"""A model as one C file that needs only `math.h`. CasADi generates the arithmetic."""

import json
import re
from collections.abc import Sequence

import casadi

from koopman_ros import __version__
from koopman_ros.models.export.casadi_functions import create_step_functions
from koopman_ros.models.parts import ModelParts

_MODEL_INTERFACE = """
/* Start from {macro}_HISTORY rows of states, oldest first, and the rows of inputs between them. */
void {prefix}_initialize(const casadi_real* states, const casadi_real* inputs, casadi_real* memory) {{
  {prefix}_call_initialize(states, inputs, memory);
}}

/* Apply one row of inputs, update the memory, and write the next row of states. */
void {prefix}_step(casadi_real* memory, const casadi_real* inputs, casadi_real* states) {{
  casadi_real next[{macro}_MEMORY_SIZE];
  int i;
  {prefix}_call_step(memory, inputs, next);
  for (i = 0; i < {macro}_MEMORY_SIZE; ++i) memory[i] = next[i];
  for (i = 0; i < {macro}_STATE_COUNT; ++i) states[i] = next[{macro}_MEMORY_SIZE - {macro}_STATE_COUNT + i];
}}

/* Write `steps` rows of states. `inputs` has {macro}_HISTORY - 1 + steps rows. */
void {prefix}_forecast(const casadi_real* states, const casadi_real* inputs, int steps,
    casadi_real* future) {{
  casadi_real memory[{macro}_MEMORY_SIZE];
  casadi_real recent[{macro}_HISTORY * {macro}_STATE_COUNT];
  const int size = {macro}_HISTORY * {macro}_STATE_COUNT;
  int step, i, next_lift = 0;
  for (step = 0; step < steps; ++step) {{
    const casadi_real* past_inputs = inputs ? inputs + step * {macro}_INPUT_COUNT : 0;
    if (step == next_lift) {{
      for (i = 0; i < size; ++i) {{
        int index = step * {macro}_STATE_COUNT + i;
        recent[i] = index < size ? states[index] : future[index - size];
      }}
      {prefix}_initialize(recent, past_inputs, memory);
      next_lift += {macro}_RELIFT_STEPS;
    }}
    {prefix}_step(memory, inputs ? past_inputs + ({macro}_HISTORY - 1) * {macro}_INPUT_COUNT : 0,
        future + step * {macro}_STATE_COUNT);
  }}
}}
"""
# CasADi's functions have parameters that they may not use, and each file defines the same macro.
_GENERATED_TEMPLATE = """
#ifdef __GNUC__
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
#endif
{code}
#undef CASADI_PREFIX
#ifdef __GNUC__
#pragma GCC diagnostic pop
#endif
"""
_CALL_TEMPLATE = """
static void {prefix}_call_{name}(const casadi_real* first, const casadi_real* second, casadi_real* result) {{
  const casadi_real* arguments[{argument_count}];
  casadi_real* results[{result_count}];
  casadi_int integers[{integer_count}];
  casadi_real reals[{real_count}];
  arguments[0] = first;
  arguments[1] = second;
  results[0] = result;
  {prefix}_generated_{name}(arguments, results, integers, reals, 0);
}}
"""


def generate_model_source(model: ModelParts, name: str) -> str:
    """Return C source whose public names start with `name`, as far as that is an identifier.

    Raises:
        KoopmanError: If the model cannot be exported.
    """
    functions = create_step_functions(model)
    constants = {
        "DT": model.dt,
        "HISTORY": model.history,
        "RELIFT_STEPS": model.relift_steps or 0,
        "STATE_COUNT": len(model.state_names),
        "INPUT_COUNT": len(model.input_names),
        "MEMORY_SIZE": functions[0].numel_out(0),
    }
    channels = {"States": model.state_names, "Inputs": model.input_names}
    return generate_source(name, functions, constants, channels, _MODEL_INTERFACE)


def generate_source(
    name: str,
    functions: Sequence[casadi.Function],
    constants: dict[str, float],
    channels: dict[str, list[str]],
    interface: str,
) -> str:
    """Return a C file.

    Args:
        name: Gives the prefix of the public names.
        functions: Each has two arguments and one result, and becomes `PREFIX_call_NAME`.
        constants: Each becomes a macro.
        channels: Lists of names for the header comment, by their title.
        interface: The public functions, as a template with the fields `prefix` and `macro`.
    """
    prefix = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
    prefix = prefix if prefix[:1].isalpha() else f"koopman_{prefix}".strip("_")
    generator = casadi.CodeGenerator(f"{prefix}_generated", {"casadi_int": "int", "with_export": False})
    calls = []
    for function in functions:
        arguments = function.mx_in()
        renamed = casadi.Function(
            f"{prefix}_generated_{function.name()}", arguments, function.call(arguments, True, False)
        )
        generator.add(renamed)
        sizes = {
            "argument": renamed.sz_arg(),
            "result": renamed.sz_res(),
            "integer": renamed.sz_iw(),
            "real": renamed.sz_w(),
        }
        counts = {f"{role}_count": max(size, 1) for role, size in sizes.items()}
        calls.append(_CALL_TEMPLATE.format(prefix=prefix, name=function.name(), **counts))
    # A name must not end the comment, nor form a trigraph.
    titles = "".join(
        f" * {title}: {json.dumps(names).replace('*', '\\u002a').replace('??', '?\\u003f')}\n"
        for title, names in channels.items()
    )
    header = (
        f"/* Generated by koopman_ros {__version__}. The public functions are at the end of this file.\n"
        " * They keep no state and use no heap. For single precision, compile with -Dcasadi_real=float.\n"
        f"{titles} */\n"
    )
    macros = "".join(f"#define {prefix.upper()}_{key} {value!r}\n" for key, value in constants.items())
    return (
        header
        + macros
        + _GENERATED_TEMPLATE.format(code=generator.dump())
        + "".join(calls)
        + interface.format(prefix=prefix, macro=prefix.upper())
    )
