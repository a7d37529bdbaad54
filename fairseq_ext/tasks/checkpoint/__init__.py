"""What a checkpoint holds so that its model can be used without the recipe."""
