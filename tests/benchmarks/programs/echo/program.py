import meshd


class Echo(meshd.Program):
    def task(self, op, arg):
        return arg
