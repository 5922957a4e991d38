from colofunc.core.errors import Error
from colofunc.core.mesh import Mesh, rank, world_size
from colofunc.core.spec import P
from colofunc.runtime.launch import launch

__all__ = ["Error", "Mesh", "P", "launch", "rank", "world_size"]
