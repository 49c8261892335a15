import meshd


class Squares(meshd.Program):
    def item(self, item):
        if item == "x":
            raise meshd.InputError("no number")
        return item * item
