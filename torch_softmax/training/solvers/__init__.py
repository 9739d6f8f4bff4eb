"""The solvers, which optimise one flat parameter vector and call the fused loss without autograd."""
