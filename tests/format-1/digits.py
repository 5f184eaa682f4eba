def reward(reply, task):
    return sum(map(str.isdigit, reply)) / 6
