"""Registers the built-in agents, filters, detectors and learners' parts."""

import nsbench.agents.baselines
import nsbench.agents.pad.agent
import nsbench.agents.plasticity
import nsbench.agents.secbad.agent  # noqa: F401  (these modules register their agents)
from nsbench.agent import AGENTS, Agent, get_agent_name
from nsbench.agents.avg.agent import AVG, FactoredAVG
from nsbench.agents.finite_mdp.lsvi import LSVIUCB
from nsbench.agents.finite_mdp.tabular import QUCB, UCBMQ
from nsbench.agents.ppo.agent import PPO
from nsbench.agents.sac.agent import SAC
from nsbench.agents.stream_ac.agents import RTUAC, IntentionalAC, StreamAC, StreamAC2026
from nsbench.agents.stream_ac.rac import StreamRAC
from nsbench.agents.stream_ac.whitened import WhitenedAC
from nsbench.agents.wrappers.context import context
from nsbench.agents.wrappers.oracle import oracle
from nsbench.agents.wrappers.restart import restart


def _register_restarts(learner: type[Agent], **detector_by_prefix: str) -> None:
    """Registers `<prefix>_<learner>` for each detector, and `oracle_restart_<learner>`."""
    for prefix, detector in {**detector_by_prefix, "oracle_restart": "truth"}.items():
        AGENTS.register(f"{prefix}_{get_agent_name(learner)}")(restart(learner, detector))


_STREAMING_LEARNERS = AVG, FactoredAVG, StreamAC, StreamAC2026, StreamRAC, IntentionalAC
_learner: type[Agent]
for _learner in (*_STREAMING_LEARNERS, PPO, SAC):
    AGENTS.register(f"oracle_{get_agent_name(_learner)}")(oracle(_learner))
for _learner in _STREAMING_LEARNERS:
    AGENTS.register(f"context_{get_agent_name(_learner)}")(context(_learner))
AGENTS.register("oracle_ac")(oracle(WhitenedAC))
AGENTS.register("context_ac")(context(WhitenedAC, "structured"))
for _learner in (AVG, StreamAC, IntentionalAC, RTUAC):
    _register_restarts(_learner, restart="calibrated", timed="steps")
AGENTS.register("restart_ac")(restart(WhitenedAC))
AGENTS.register("oracle_restart_ac")(restart(WhitenedAC, "truth"))
_register_restarts(UCBMQ, darling="tabular", timed="episodes")
_register_restarts(LSVIUCB, darling="linear", timed="episodes")
AGENTS.register("restartq_ucb")(restart(QUCB, "episodes"))
