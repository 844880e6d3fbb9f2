"""What a Google Cloud project lacks for a pod, and the commands that mend it. Changes nothing."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fidicl_jax.launch import shell

_BASIC = {"roles/owner", "roles/editor"}
_WRITERS = {f"roles/storage.{role}" for role in ("admin", "objectAdmin", "objectUser")}


@dataclass(frozen=True)
class Requirement:
    """Something that a pod needs, whether the project has it, and the command that adds it."""

    what: str
    present: bool | None  # None if the account may not look
    remedy: str

    def __str__(self) -> str:
        verdict = {True: "ok", False: "missing", None: "unknown"}[self.present]
        return f"{verdict:<9}{self.what}" + ("" if self.present else f"\n{'':9}{self.remedy}")


def check(
    project: str, zone: str, bucket: str, service_account: str | None
) -> Iterator[Requirement]:
    """Yields each requirement in turn, and stops early if there is no login or no project."""
    shell.require("gcloud")
    accounts = _ask("auth", "list", "--filter=status:ACTIVE")
    yield _require("a login", bool(accounts), "auth", "login")
    if not accounts:
        return
    described = _ask("projects", "describe", project)
    yield _require(f"the project {project}", bool(described), "projects", "create", project)
    if not described:
        return
    billing, here = _ask("billing", "projects", "describe", project), f"--project={project}"
    link = ("billing", "projects", "link", project, "--billing-account=ACCOUNT_ID")
    yield _require("billing", billing and bool(billing.get("billingEnabled")), *link)

    services = _ask("services", "list", "--enabled", here)
    names = {service["config"]["name"] for service in services or ()}
    for api in ("tpu.googleapis.com", "compute.googleapis.com"):
        enabled = None if services is None else api in names
        yield _require(f"the API {api}", enabled, "services", "enable", api, here)

    account, policy = accounts[0]["account"], _ask("projects", "get-iam-policy", project)
    user = f"{'serviceAccount' if account.endswith('.gserviceaccount.com') else 'user'}:{account}"
    for role in ("roles/tpu.admin", "roles/iam.serviceAccountUser"):
        grant = ("add-iam-policy-binding", project, f"--member={user}", f"--role={role}")
        granted = _grants(policy, user, {role, *_BASIC})
        yield _require(f"{role} for {account}", granted, "projects", *grant)

    # `tpu-vm ssh` makes this same request, for the project's SSH keys and OS Login setting.
    grant = ("add-iam-policy-binding", project, f"--member={user}", "--role=roles/compute.viewer")
    readable = bool(_ask("compute", "project-info", "describe", here))
    yield _require("access to the Compute project, for SSH", readable, "projects", *grant)

    bucket = f"gs://{bucket.removeprefix('gs://').partition('/')[0]}"
    exists = bool(_ask("storage", "buckets", "describe", bucket, here))
    create = ("storage", "buckets", "create", bucket, f"--location={zone.rpartition('-')[0]}", here)
    yield _require(f"the bucket {bucket}", exists, *create)

    email = service_account or f"{described['projectNumber']}-compute@developer.gserviceaccount.com"
    workers = f"serviceAccount:{email}"
    on_bucket = _ask("storage", "buckets", "get-iam-policy", bucket, here) if exists else {}
    writes = _grants(policy, workers, _WRITERS | _BASIC) or _grants(on_bucket, workers, _WRITERS)
    grant = ("add-iam-policy-binding", bucket, f"--member={workers}", "--role=roles/storage.admin")
    yield _require(f"the workers' access to {bucket}", writes, "storage", "buckets", *grant)


def _require(what: str, present: bool | None, *remedy: str) -> Requirement:
    return Requirement(what, present, shlex.join(["gcloud", *remedy]))


def _ask(*words: str) -> Any:
    """Returns gcloud's JSON answer, or None if it refuses."""
    try:
        return json.loads(shell.run(["gcloud", *words, "--format=json", "--quiet"]))
    except shell.ToolError:
        return None


def _grants(policy: Any, member: str, roles: set[str]) -> bool | None:
    if policy is None:
        return None
    bindings = policy.get("bindings", [])
    return any(grant["role"] in roles and member in grant["members"] for grant in bindings)
