"""Functions whose annotations are strings."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from decimal import Decimal


def plan(trip: Trip, days: list[date] | None = None) -> Trip | Stay: ...


def charge(amount: Decimal) -> None: ...


def bill(invoices: list[Invoice]) -> None: ...


@dataclass
class Trip:
    day: date
    then: Trip | Stay | None = None


@dataclass
class Stay:
    nights: int


@dataclass
class Invoice:
    total: Decimal
