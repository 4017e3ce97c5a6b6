"""Asks a policy about one of its own attempts."""

from forkwise.samplers.policy import Policy
from forkwise.trajectories import Problem, Rollout


async def review(root: Rollout, attempt: str, policy: Policy, instruction: str, opening: str, max_tokens: int) -> str:
    """The reply, which is made to start with `opening`: that keeps small and base models to the form."""
    # The instruction comes first, so that all reviews share its prefill.
    request = (
        f"{instruction}\n\nProblem:\n{Problem(root.prompt).question}\n\n"
        f"Attempt:\n{attempt}\n\nFeedback:\n{root.verdict.feedback}\n\n"
    )
    prefix = policy.chat.encode(request, enable_thinking=False) + policy.chat.tokenize(opening)
    sampling = policy.sampling.but(max_tokens=max_tokens, stop=())
    reply = await policy.generate(prefix, (*root.place, "review"), sampling)
    return opening + policy.chat.decode(reply.tokens)
