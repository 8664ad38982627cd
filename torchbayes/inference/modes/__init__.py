"""The modes of any density: finding them, weighing them, and splitting a posterior among them."""
