"""From a case to the arguments of a call: sizes, layouts, values and integers."""
