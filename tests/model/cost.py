"""Prints the table in docs/payloads.md: `python -m tests.model.cost`."""

import time
import timeit
from dataclasses import make_dataclass

import msgspec
import pydantic

from driftway.model.payloads.serializer import Serializer

FIELDS = {"id": int, "name": str, "total": float, "tags": list[str]}
ORDER = {"id": 1234, "name": "order-1234", "total": 12.5, "tags": ["a", "b"]}
IN_A_MIB = 16_900


def cost(fn, argument):
    timer = timeit.Timer(lambda: fn(argument), timer=time.process_time)
    count = max(1, int(0.02 / max(timer.timeit(1), 1e-6)))
    seconds = min(timer.repeat(5, count)) / count
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-4 else f"{seconds * 1e3:.1f} ms"


def costs(annotation, value):
    serializer = Serializer(annotation, "The value")
    return f"{cost(serializer.encode, value)} | {cost(serializer.decode, serializer.encode(value))}"


def main():
    record = make_dataclass("Order", FIELDS.items())
    struct = msgspec.defstruct("Order", FIELDS.items())
    model = pydantic.create_model("Order", **FIELDS)
    print("| Value | Encode one | Decode one | Encode 1 MiB | Decode 1 MiB |")
    print("|---|---|---|---|---|")
    print(f"| `int` | {costs(int, 1234)} | {costs(list[int], [1234] * (2**20 // 5))} |")
    print(f"| `str` | {costs(str, 'hello')} | {costs(str, 'a' * 2**20)} |")
    for name, annotation, make in [
        ("Dict of four fields", dict, dict),
        ("Struct", struct, struct),
        ("Dataclass", record, record),
        ("Union of two dataclasses", record | make_dataclass("Refusal", [("why", str)]), record),
        ("pydantic model", model, model),
    ]:
        many = [make(**ORDER) for _ in range(IN_A_MIB)]
        print(f"| {name} | {costs(annotation, many[0])} | {costs(list[annotation], many)} |")


if __name__ == "__main__":
    main()
