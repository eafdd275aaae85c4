"""A text game: get through three rooms of a cave. Each has a door and a pit."""

import random
import re

ROOMS = 3
WAYS = ("north", "south", "east", "west")


class Cave:
    def reset(self, seed):
        self.chance = random.Random(seed)  # so that a group's episodes are in the same cave
        self.passed = 0
        return self.next_room()

    def step(self, reply):
        """The first direction in the reply is the move. Any but the door's ends the game."""
        if re.findall("|".join(WAYS), reply.lower())[:1] != [self.door]:
            return "You fall.", 0, True
        self.passed += 1
        return self.next_room(), 1 / ROOMS, self.passed == ROOMS

    def next_room(self):
        self.door, pit = self.chance.sample(WAYS, 2)
        sights = [f"The door is to the {self.door}.", f"A pit is to the {pit}."]
        self.chance.shuffle(sights)
        return f"{' '.join(sights)} Which way is the door?"


def caves(first=0):
    for seed in range(first, first + 10_000):
        yield {"prompt": [{"role": "user", "content": "You are in a cave."}], "seed": seed}


def other_caves():
    return caves(first=10_000)
