"""The `preprocess` of adapt.yaml. The checkpoint holds a copy of this module."""


def without_sevens(line):
    return line.replace("7", "1")
