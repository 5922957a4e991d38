"""Trees, meshes, layouts, errors and programs: the values that every other floor shares."""
