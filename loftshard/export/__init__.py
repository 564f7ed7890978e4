"""Write a trained model in forms that other tools load."""
