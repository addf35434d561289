"""What a script could rely on in the first release, 968320e, still holds.

traces/released.json.xz has what that release printed: the JSON of each command on format-1.bin, and
the flags in each command's help. Never regenerate it.
"""

import json
import lzma
import shutil

import jsonschema
import pytest
from harness import MEMANALYZE, TESTS, record, run, summary, text

RELEASED = json.loads(lzma.decompress((TESTS / "traces/released.json.xz").read_bytes()))

# These are sentences for people, which may be reworded.
PROSE = {"advice", "warnings"}

# That release took its sample of resident memory from Python's teardown, after the script's end.
CORRECTED = "$[1].processes[0].resident."


def differences(old, new, path="$"):
    """Where `new` lacks a field of `old`, or has another value."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            if key not in new or (key in PROSE and type(value) is not type(new[key])):
                yield f"{path}.{key} is missing"
            elif key not in PROSE:
                yield from differences(value, new[key], f"{path}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{path}[{index}]")
    elif path.startswith(CORRECTED):
        assert type(old) is type(new), path
    elif old != new or isinstance(old, bool) != isinstance(new, bool):
        yield f"{path} was {old!r:.100} and is {new!r:.100}"


def output_of(command):
    shutil.copy(TESTS / "traces/format-1.bin", "trace.bin")
    done = run(MEMANALYZE, *command.split(), "--json", check=False)
    return done.returncode, json.loads(done.stdout)


@pytest.mark.parametrize("command", RELEASED["json"])
def test_json_keeps_every_field_and_figure_and_fits_its_schema(command):
    status, document = output_of(command)
    assert list(differences(RELEASED["json"][command], [status, document])) == []
    name = command.split()[0].replace("trace.bin", "summary")
    jsonschema.validate(document, json.loads(text("schema", name)))


def test_the_schema_refuses_a_figure_of_the_wrong_type():
    _, document = output_of("trace.bin")
    document["leaks"][0]["bytes"] = "many"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document, json.loads(text("schema")))


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_flag_still_parses(command):
    for flag in RELEASED["flags"][command]:
        done = run(MEMANALYZE, *command.split(), *flag.split(), "--help", check=False)
        assert done.returncode == 0, f"{flag}: {done.stderr}"


def test_a_trace_has_the_job_id_and_world_size_that_the_launcher_gave():
    record("sh", "-c", ":", SLURM_JOB_ID=4711, WORLD_SIZE=8, RANK=3)
    found = summary()
    (trace,), (process,) = found["traces"], found["processes"]
    assert (trace["job_id"], trace["world_size"], process["rank"]) == ("4711", 8, 3)
