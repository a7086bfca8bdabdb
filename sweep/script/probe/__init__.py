"""A probe runs a script for a few steps, so that they can be compared with another probe's.

It holds the weights still and gives each example the same random numbers. Two ways to run the same
training must then agree in every gradient, and in all that the script keeps beside the weights.
After that the weights move, for the proof that both runs take the same course.
"""
