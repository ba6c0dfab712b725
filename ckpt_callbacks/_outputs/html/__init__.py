"""Reports as one self-contained HTML file, or as a fragment for a notebook.

Python decides what is true (states, layers, the verdict) and writes the parts that need no script.
The scripts draw the heat maps, the curves and the table from JSON inside the page.
"""
