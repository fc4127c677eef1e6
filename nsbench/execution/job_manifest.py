"""Builds the manifest of a job."""

import dataclasses
import datetime
import hashlib
import json
from collections.abc import Mapping
from platform import platform as get_machine

from nsbench.probe.hooks import get_probe_hooks
from nsbench.runtime.job import Job
from nsbench.runtime.program import Program
from nsbench.settings import get_stored_settings
from nsbench.storage.manifest import Manifest
from nsbench.storage.provenance import get_commit, get_versions


def build_manifest(
    job: Job, width: int, platform: str, device: str | None, sources: Mapping[str, bytes]
) -> Manifest:
    """Returns the fields that are known before tracing. `add_program_fields` adds the others.

    Args:
      job: the job to describe.
      width: the number of seed runs in a shard.
      platform: "cpu" or "gpu".
      device: the JAX device kind, if it is known.
      sources: the contents of the scenario file, imported files and models, by name.
    """
    keys, source = job.seed_keys, job.source
    fields = {
        "env": job.env.name,
        "scenario": job.env.definition,
        "spec": dataclasses.asdict(job.env.spec),
        "features": source.codes if source else job.env.codes,
        "agent": job.agent.name,
        "learner": job.agent.learner_name,
        "origin": source and source.description,
        "lifelong": job.agent.lifelong,
        "settings": {k: get_stored_settings(x) for k, x in job.trials.items()},
        "privileges": sorted(job.agent.privileges),
        "seeds": job.seeds,
        "draw_index": job.draw_index,
        "steps": job.steps,
        "length": job.length,
        "bin_steps": job.bin_steps,
        "trace": job.trace,
        "trace_window": job.trace_window,
        "eval_every": job.eval_every,
        "eval_action": job.eval_action if job.eval_every else None,
        "eval_steps": job.eval_steps,
        "checkpoints": job.checkpoints,
        "engine": job.env.engine,
        "physics_code": get_probe_hooks(job.env).hash_untraced_physics(),
        "platform": platform,
        "device": device,
        "shard_width": width,
        "shards": [keys[i : i + width] for i in range(0, len(keys), width)],
        "sources": {name: hashlib.sha256(data).hexdigest() for name, data in sources.items()},
        "versions": get_versions(),
        "commit": get_commit(),
        "machine": get_machine(),
        "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
    }
    # The round trip makes the values comparable with those of a stored manifest.
    return Manifest(**json.loads(json.dumps(fields, default=repr)))


def add_program_fields(manifest: Manifest, program: Program) -> Manifest:
    """Returns a copy of `manifest` with the fields that tracing determines."""
    return dataclasses.replace(
        manifest,
        pretraining_steps=program.pretraining_steps,
        agent_bytes=program.agent_bytes,
        program=program.fingerprint,
        code=program.code,
        env_code=program.env_code,
        eval_code=program.evaluator.code if program.evaluator else None,
    )
