"""Release tools: check a build against live runs, roll it out, and remove old code branches.

These are the functions behind `dw check`, `dw lock`, `dw patches` and the `dw rollout:*` commands.

```python
report = await check(client, orders)
if report.ok:
    await Rollouts(client).promote("build-b")
```
"""

from driftway.model.admin import Change, Policy
from driftway.release.checking import check, check_histories
from driftway.release.findings import Coverage, Finding, Report
from driftway.release.local_replay import LocalReplay, replay_locally
from driftway.release.lockfile.generating import Wait
from driftway.release.lockfile.locking import Locked, check_lock, lock
from driftway.release.patch_applying import AppliedPatches, ManualEdit, apply_patches
from driftway.release.patch_usage import Patch, patches
from driftway.release.rollouts import RefusedError, Rollouts
from driftway.release.upgrading import Upgrade, upgrade
from driftway.release.waves import Wave

__all__ = [
    "AppliedPatches",
    "Change",
    "Coverage",
    "Finding",
    "LocalReplay",
    "Locked",
    "ManualEdit",
    "Patch",
    "Policy",
    "RefusedError",
    "Report",
    "Rollouts",
    "Upgrade",
    "Wait",
    "Wave",
    "apply_patches",
    "check",
    "check_histories",
    "check_lock",
    "lock",
    "patches",
    "replay_locally",
    "upgrade",
]
