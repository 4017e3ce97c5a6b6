"""Asks a policy about one of its own attempts."""

from forkwise.models.chat import ChatFormat
from forkwise.samplers.policy import Policy
from forkwise.trajectories import Problem, Rollout, Tokens


async def review(root: Rollout, attempt: str, policy: Policy, instruction: str, opening: str, max_tokens: int) -> str:
    """Returns the policy's reply. It is prefilled with `opening`, which keeps small and base models to the format."""
    prefix = review_prefix(root, attempt, policy.chat, instruction, opening)
    sampling = policy.sampling.replace(max_tokens=max_tokens, stop=())
    reply = await policy.generate(prefix, (*root.place, "review"), sampling)
    return opening + policy.chat.decode(reply.tokens)


def review_prefix(root: Rollout, attempt: str, chat: ChatFormat, instruction: str, opening: str) -> Tokens:
    """Returns the token ids of a new conversation that asks for the review.

    A follow-up turn would reuse the root's KV cache, but there a small model tends to deny that it failed.
    """
    attempt, feedback = map(chat.escape_special_tokens, (attempt, root.verdict.feedback))
    request = review_request(instruction, Problem(root.prompt).question, attempt, feedback)
    return chat.encode(request, enable_thinking=False) + chat.tokenize(opening)


def review_request(instruction: str, question: str, attempt: str, feedback: str) -> str:
    """The instruction comes first, so that all reviews share its prefill."""
    return f"{instruction}\n\nProblem:\n{question}\n\nAttempt:\n{attempt}\n\nFeedback:\n{feedback}\n\n"
