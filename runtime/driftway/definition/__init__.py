"""Loading workflow classes and analyzing their source.

`define` scans one class for its fingerprint, change points and hazards. `App` collects the
workflows and activities that a worker serves.
"""

from driftway.definition.app import App
from driftway.definition.change_points import check_call_site, unseen_call_error
from driftway.definition.definition import Definition, define
from driftway.definition.hazards import Hazard, HazardsError
from driftway.definition.importing import AppImportError, load_app

__all__ = [
    "App",
    "AppImportError",
    "Definition",
    "Hazard",
    "HazardsError",
    "check_call_site",
    "define",
    "load_app",
    "unseen_call_error",
]
