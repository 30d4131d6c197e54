"""The solvers. All of them work on a reduced problem, in its coordinates θ."""
