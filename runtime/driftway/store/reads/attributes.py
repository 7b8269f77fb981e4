"""SQL fragments that filter runs by their search attributes."""

from typing import Literal

from msgspec import Struct

Operator = Literal["=", "<", "<=", ">", ">="]

ATTRIBUTES_OF_RUN = """
(SELECT jsonb_object_agg(a.key, a.value)::text FROM driftway.attributes a WHERE a.run_id = r.id)
"""


class AttributeCondition(Struct, frozen=True):
    """One condition on a search attribute, such as `amount >= 100`.

    In its SQL, `{0}` and `{1}` stand for the numbers of the parameters `key` and `values`.
    """

    key: str
    operator: Operator
    values: list[str]
    """JSON values. `=` matches any of them; the other operators have exactly one."""

    @property
    def _value_sql(self) -> str:
        if self.operator == "=":
            return "a.value = ANY (${1}::jsonb[])"
        # jsonb orders values of different types too (any number is greater than any string), so
        # the types must be compared as well.
        value = "(${1}::jsonb[])[1]"
        return f"a.value {self.operator} {value} AND jsonb_typeof(a.value) = jsonb_typeof({value})"

    @property
    def matches_run_sql(self) -> str:
        """A test on the run `r`. As a scalar subquery it always costs one index look-up."""
        own = "a.run_id = r.id AND a.key = ${0}"
        return f"(SELECT {self._value_sql} FROM driftway.attributes a WHERE {own})"

    @property
    def matching_ids_sql(self) -> str:
        """A query for the ids of the runs that match."""
        return (
            f"SELECT a.run_id FROM driftway.attributes a WHERE a.key = ${{0}} AND {self._value_sql}"
        )
