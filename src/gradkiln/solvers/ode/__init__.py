"""Initial value problems, solved in adaptive steps that derivatives of any order pass through."""
