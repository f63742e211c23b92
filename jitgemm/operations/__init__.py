"""Operations that run several products or another kernel under one `parallel_for`, each with its site."""
