import json
import random
import subprocess

import pytest
from toy_engines import Tiles, linear, plugins, toys  # noqa: F401

import forklab as fl
from forklab.engines.engine import name_id

KNOBS = (
    fl.Knob("typed.block", 5, "a stepped int", minimum=2, maximum=11, step=3),
    fl.Knob("typed.size", 64, "a listed int", values=(64, -(2**63), 0)),
    fl.Knob("typed.any", 0),
    fl.Knob("typed.ratio", 0.5, "größe", minimum=0.0, maximum=1.0),
    fl.Knob("typed.mode", "b", values=("", "b")),
    fl.Knob("typed.label", "", max_length=8, deprecated=True),
)
DETAILS = fl.EngineDetails(name_id("typed"), KNOBS)
CONFIG = fl.EngineConfig("typed", {"typed.block": 8, "typed.ratio": 1.0, "typed.mode": "", "typed.any": 0})

# hipDNN's layout, written out apart from the table that forklab reads. Its details have one more field.
SCHEMA = """
table IntValue { value: long; }  table FloatValue { value: double; }  table StringValue { value: string; }
union Value { IntValue, FloatValue, StringValue }
table IntConstraint { min_value: long; max_value: long; step: long = 1; valid_values: [long]; }
table FloatConstraint { min_value: double; max_value: double; }
table StringConstraint { max_length: int; valid_values: [string]; }
union Constraint { IntConstraint, FloatConstraint, StringConstraint }
table Knob {
  knob_id: string; description: string; default_value: Value (required);
  constraint: Constraint; deprecated: bool;
}
table KnobSetting { knob_id: string; value: Value; }
table EngineDetails { engine_id: long; knobs: [Knob]; behavior_notes: [int]; }
table EngineConfig { engine_id: long; knobs: [KnobSetting]; }
"""


class Typed(Tiles):
    name = "typed"
    knobs = (*Tiles.knobs, *KNOBS)

    def check(self, region, target, chosen):
        if chosen.get("typed.block") == 11 and chosen.get("typed.mode") == "":
            raise fl.ScheduleError("a block of 11 needs a mode")


@pytest.mark.parametrize("record", [DETAILS, CONFIG], ids=["details", "config"])
def test_records_round_trip(record):
    assert type(record).from_json(record.to_json()) == record
    again = type(record).from_flatbuffer(record.to_flatbuffer())
    assert again == record and again.to_json() == record.to_json()


@pytest.mark.needs("flatc")
@pytest.mark.parametrize("record", [DETAILS, CONFIG], ids=["details", "config"])
def test_flatc_reads_ours_and_we_read_flatcs(record, tmp_path):
    def flatc(*arguments):
        subprocess.run(["flatc", "--strict-json", *arguments], cwd=tmp_path, check=True)

    (tmp_path / "schema.fbs").write_text(f"{SCHEMA}\nroot_type {record.TABLE};")
    (tmp_path / "ours.bin").write_bytes(record.to_flatbuffer())
    flatc("--json", "--raw-binary", "--defaults-json", "schema.fbs", "--", "ours.bin")
    assert json.loads((tmp_path / "ours.json").read_text()) == json.loads(record.to_json())
    notes = {"behavior_notes": [1, 2]} if record is DETAILS else {}
    (tmp_path / "theirs.json").write_text(json.dumps(json.loads(record.to_json()) | notes))
    flatc("--binary", "schema.fbs", "theirs.json")
    assert type(record).from_flatbuffer((tmp_path / "theirs.bin").read_bytes()) == record


def test_damaged_buffers_give_only_our_errors(seed):
    draw, good, refused = random.Random(seed), DETAILS.to_flatbuffer(), 0
    for _ in range(1000):
        damaged = bytearray(good[: draw.choice([len(good), draw.randint(1, len(good))])])
        damaged[draw.randrange(len(damaged))] = draw.randrange(256)
        try:
            fl.EngineDetails.from_flatbuffer(bytes(damaged))
        except fl.ForklabError:
            refused += 1
    assert refused > 500
    with pytest.raises(fl.EngineError, match="1 MiB"):
        fl.EngineConfig.from_flatbuffer(bytes(2**20 + 1))


@pytest.mark.parametrize(
    "knobs",
    [
        [{"knob_id": "a.b"}],
        [{"knob_id": "a.b", "value_type": "IntValue", "value": {"value": "3"}}],
        [{"knob_id": "a.b", "value_type": "BoolValue", "value": {}}],
        [{"knob_id": "a.b", "value_type": "IntValue", "value": {}}] * 2,
        {"a.b": 3},
    ],
)
def test_malformed_json_is_refused(knobs):
    with pytest.raises(fl.EngineError, match="the JSON of an EngineConfig"):
        fl.EngineConfig.from_json(json.dumps({"engine_id": 1, "knobs": knobs}))


@pytest.mark.usefixtures("toys")
def test_a_config_is_validated_and_filled_with_defaults_when_it_is_compiled():
    fl.register(Typed)
    details = fl.EngineDetails.of("typed")
    assert {"WORK", "typed.block", "global.deterministic"} <= {knob.name for knob in details.knobs}
    assert details.default_config().compile(linear(), "sm_89").knobs["typed.block"] == 5
    knobs = fl.EngineConfig.from_flatbuffer(CONFIG.to_flatbuffer()).compile(linear(), "sm_89").knobs
    assert (knobs["ENGINE"], knobs["typed.block"], knobs["typed.size"]) == ("typed", 8, 64)
    for settings, words in [
        ({"typed.blok": 5}, "did you mean typed.block"),
        ({"block": 5}, "did you mean typed.block"),
        ({"RASTER": "gm8"}, "typed has no knob 'RASTER'"),
        ({"typed.block": 6}, "in steps of 3"),
        ({"typed.block": "5"}, "takes an int"),
        ({"typed.block": 11, "typed.mode": ""}, "a block of 11 needs a mode"),
    ]:
        config = fl.EngineConfig("typed", settings)
        with pytest.raises(fl.KnobError, match=words):
            config.compile(linear(), "sm_89")
    with pytest.raises(fl.EngineError, match="did you mean typed"):
        fl.EngineConfig("tyqed").compile(linear(), "sm_89")
