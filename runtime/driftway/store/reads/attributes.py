"""Finding runs by their search attributes."""

from typing import Literal

from msgspec import Struct

Operator = Literal["=", "<", "<=", ">", ">="]

OF_RUN = """
(SELECT jsonb_object_agg(a.key, a.value)::text FROM driftway.attributes a WHERE a.run_id = r.id)
"""


class Term(Struct, frozen=True):
    key: str
    operator: Operator
    values: list[str]
    """As JSON. Any of them may be equal; a comparison has one."""

    @property
    def _test(self) -> str:
        if self.operator == "=":
            return "a.value = ANY (${1}::jsonb[])"
        # jsonb has one order across its types, in which every number is above every string.
        value = "(${1}::jsonb[])[1]"
        return f"a.value {self.operator} {value} AND jsonb_typeof(a.value) = jsonb_typeof({value})"

    # In both, {0} and {1} stand for the numbers of the parameters `key` and `values`.

    @property
    def holds(self) -> str:
        """For the run `r`. It is one probe, whatever the planner believes about the value."""
        own = "a.run_id = r.id AND a.key = ${0}"
        return f"(SELECT {self._test} FROM driftway.attributes a WHERE {own})"

    @property
    def runs(self) -> str:
        return f"SELECT a.run_id FROM driftway.attributes a WHERE a.key = ${{0}} AND {self._test}"
