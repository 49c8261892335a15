import time

import meshd


class Items(meshd.Program):
    def __init__(self, ctx):
        self.seconds = ctx.config["seconds"]

    def item(self, item):
        if self.seconds:
            end = time.thread_time() + self.seconds
            while time.thread_time() < end:
                pass
