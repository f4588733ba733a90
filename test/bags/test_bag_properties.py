"""Property tests: the decoder and encoder against rosbags, and the bag writer against three readers."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from mcap.reader import make_reader
from rosbags.highlevel import AnyReader
from rosbags.typesys import get_types_from_msg
from rosbags.typesys.store import Typestore

from koopman_ros.bags.reader import BagReader
from koopman_ros.bags.writer import BagWriter
from koopman_ros.messages.decoder import MessageDecoder
from koopman_ros.messages.encoder import MessageTemplate

INTEGER_TYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = {name: name for name in ["bool", "float32", "float64", *INTEGER_TYPES]}
DTYPES |= {"byte": "uint8", "char": "uint8"}
ARRAY_SUFFIXES = ["", "", "[1]", "[3]", "[]", "[<=3]"]


class Field(NamedTuple):
    name: str
    element: str  # a base type, or the name of an earlier generated type
    suffix: str


class GeneratedTypes:
    """Message types of the package "own", of which the last is the root."""

    def __init__(self, fields_by_type):
        self.fields = fields_by_type
        self.root_name = list(fields_by_type)[-1]
        self.msgtype = f"own/msg/{self.root_name}"
        sources = {
            name: "uint8 CONSTANT=1\n"
            + "".join(f"{field.element}{field.suffix} {field.name}\n" for field in fields)
            for name, fields in fields_by_type.items()
        }
        self.definition = sources.pop(self.root_name)
        self.definition += "".join(f"{'=' * 80}\nMSG: own/{name}\n{text}" for name, text in sources.items())
        self.store = Typestore()
        self.store.register(get_types_from_msg(self.definition, self.msgtype))

    def __repr__(self):
        return self.definition

    def draw_value(self, data, element, path, numbers):
        """Draw a rosbags value of the type `element`. Its numbers are added to `numbers` {path: value}."""
        if element == "string":
            return data.draw(st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=5))
        if element in DTYPES:
            numbers[path[1:]] = data.draw(create_number_strategy(element))
            return numbers[path[1:]]
        values = [
            self.draw_field(data, field, f"{path}.{field.name}", numbers) for field in self.fields[element]
        ]
        return self.store.types[f"own/msg/{element}"](*values)

    def draw_field(self, data, field, path, numbers):
        if not field.suffix:
            return self.draw_value(data, field.element, path, numbers)
        length = int(field.suffix[1]) if field.suffix[1].isdigit() else data.draw(st.integers(0, 3))
        values = [self.draw_value(data, field.element, f"{path}[{i}]", numbers) for i in range(length)]
        return np.array(values, DTYPES[field.element]) if field.element in DTYPES else values


def create_number_strategy(base_type):
    if base_type == "bool":
        return st.booleans()
    if base_type.startswith("float"):
        return st.floats(allow_nan=False, width=int(base_type[-2:]))
    if base_type == "byte":  # rosbags packs it as signed, ROS 2 as unsigned
        return st.integers(0, 127)
    limits = np.iinfo(DTYPES[base_type])
    return st.integers(max(int(limits.min), -(2**53)), min(int(limits.max), 2**53))  # exact in a float64


@st.composite
def generate_types(draw):
    fields_by_type = {"Constants": []}
    for type_index in range(draw(st.integers(1, 3))):
        elements = st.sampled_from([*DTYPES, "string"]) | st.sampled_from([*fields_by_type, "string"])
        pairs = draw(st.lists(st.tuples(elements, st.sampled_from(ARRAY_SUFFIXES)), min_size=1, max_size=4))
        fields_by_type[f"Type{type_index}"] = [Field(f"f{index}", *pair) for index, pair in enumerate(pairs)]
    return GeneratedTypes(fields_by_type)


def decode_payloads(decoder, payloads):
    """Return one {field: value} for each payload."""
    sizes = np.array([len(payload) for payload in payloads])
    spans = np.column_stack([np.cumsum(sizes) - sizes, sizes, np.arange(len(sizes))])
    buffer = np.frombuffer(b"".join(payloads), np.uint8)
    values = decoder.decode_payloads(buffer, spans, np.empty(len(sizes), np.int64), np.empty((len(sizes), 0)))
    assert decoder.damaged_count == 0, decoder.last_error
    return [{name: row[i] for name, i in decoder.columns.items() if not np.isnan(row[i])} for row in values]


def get_field(message, path):
    for component in path.replace("[", ".").replace("]", "").split("."):
        message = message[int(component)] if component.isdigit() else getattr(message, component)
    return message


@settings(max_examples=60)
@given(generate_types(), st.sampled_from(["little-endian", "big-endian", "ros1"]), st.data())
def test_decoder_reads_what_rosbags_serializes(types, wire_format, data):
    expected = [{}, {}]
    messages = [types.draw_value(data, types.root_name, "", numbers) for numbers in expected]
    if wire_format == "ros1":
        payloads = [types.store.serialize_ros1(message, types.msgtype) for message in messages]
    else:
        little_endian = wire_format == "little-endian"
        payloads = [
            types.store.serialize_cdr(message, types.msgtype, little_endian=little_endian)
            for message in messages
        ]
    decoder = MessageDecoder(
        types.msgtype, types.definition, is_ros1=wire_format == "ros1", require_exact_size=True
    )
    assert decode_payloads(decoder, payloads) == expected


@settings(max_examples=30)
@given(generate_types(), st.data())
def test_rosbags_reads_what_the_encoder_serializes(types, data):
    expected = {}
    types.draw_value(data, types.root_name, "", expected)
    template = MessageTemplate(types.msgtype, list(expected), definition=types.definition)
    values = np.array(list(expected.values()), float)
    payload = template.pack(0, values)
    assert template.pack_many([0], values[None]) == [payload]
    message = types.store.deserialize_cdr(payload, types.msgtype)
    assert {path: get_field(message, path) for path in expected} == expected


WRITES = st.tuples(
    st.sampled_from(["/a", "/b", "/robot/c"]),
    st.integers(0, 2**62),
    st.binary(max_size=40).map(lambda body: b"\0\1\0\0" + body),
)


@settings(max_examples=30)
@given(st.lists(st.lists(WRITES, max_size=6), min_size=1, max_size=5))
def test_every_reader_returns_what_the_writer_wrote(batches):
    expected = [message for batch in batches for message in batch]
    with tempfile.TemporaryDirectory() as directory:
        with BagWriter(directory) as writer:
            writer.add_topic("/unused", "std_msgs/msg/Empty")
            for batch in batches:
                writer.flush()
                for topic, received_ns, payload in batch:
                    writer.add_topic(topic, "std_msgs/msg/String")
                    writer.write(topic, received_ns, payload)

        bag = BagReader(directory)
        names = list(bag.topics)
        actual = [
            (names[i], *rest) for block in bag.iterate_blocks(names) for i, *rest in block.iterate_messages()
        ]
        assert actual == expected
        assert bag.notes == []
        assert bag.expected_message_counts == {
            name: sum(message[0] == name for message in expected) for name in names
        }

        with AnyReader([Path(directory)]) as reader:
            assert sorted(
                (connection.topic, time_ns, bytes(payload))
                for connection, time_ns, payload in reader.messages()
            ) == sorted(expected)
        with writer.path.open("rb") as file:
            records = make_reader(file, validate_crcs=True).iter_messages()
            assert sorted(
                (channel.topic, message.log_time, message.data) for _, channel, message in records
            ) == sorted(expected)
