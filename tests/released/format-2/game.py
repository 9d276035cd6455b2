class Game:
    """An environment with one tool. Its answers depend on everything that happened before."""

    def reset(self, seed, **row):
        self.count = seed % 7
        self.turns = 0
        return f" from {self.count}"

    def step(self, response):
        self.count += len(response)
        self.turns += 1
        reward = self.count % 3 / 4
        done = self.count % 5 == 0
        return f"now {self.count}", reward, done

    def get_reward(self):
        return self.turns / 10

    def add(self, amount: int) -> str:
        """Adds to the count.

        Args:
            amount: How much to add.
        """
        self.count += amount
        return f"got {self.count}"
