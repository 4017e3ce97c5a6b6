import forkwise


class Scaled(forkwise.Loss):
    scale: float = 1.0

    def terms(self, tokens):
        return -self.scale * tokens.advantages * tokens.logprobs
