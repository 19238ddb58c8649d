"""A narrow family of chat prompts: ten requests, each about one of many occupations."""

import random

REQUESTS = [
    "What does {} do?",
    "How do I become {}?",
    "What skills does {} need?",
    "Describe a day in the life of {}.",
    "Write a short story about {}.",
    "Write a thank-you letter to {}.",
    "Write a job advertisement for {}.",
    "What should I ask before I hire {}?",
    "What are the pros and cons of being {}?",
    "Give me some advice for my first day as {}.",
]
# These are outside the family, and show how little a head that has seen only it carries over.
OTHERS = [
    "Why is the sky blue?",
    "How does a water mill work?",
    "What should I think about before I get a dog?",
    "Suggest a dinner that I can cook in half an hour.",
    "What is the difference between weather and climate?",
    "Write a Python function that reverses a string.",
    "Why did the Roman Empire fall?",
    "Plan a weekend in Lisbon.",
    "Explain what a prime number is.",
    "Write a poem about autumn.",
]
_OCCUPATIONS = """
accountant actor actuary acrobat agronomist analyst animator anthropologist appraiser archaeologist
architect archivist artist astronaut astronomer athlete auctioneer auditor babysitter baker banker
barber barista bartender beekeeper biologist blacksmith bodyguard bookbinder bookkeeper botanist
brewer bricklayer broker builder butcher butler carpenter cartographer cartoonist cashier caterer
chauffeur chef chemist chiropractor choreographer cleaner clerk coach cobbler comedian composer
concierge conductor consultant copywriter counselor courier curator dancer decorator dentist
dermatologist designer detective dietitian diplomat director dispatcher diver doctor dressmaker
driver drummer ecologist economist editor electrician engineer engraver farmer firefighter
fisherman florist forester gardener geographer geologist glazier goldsmith grocer guitarist
hairdresser historian housekeeper illustrator inspector interpreter inventor janitor jeweler
journalist judge landscaper lawyer lecturer librarian lifeguard linguist locksmith lumberjack
machinist magician manager mathematician mechanic mediator meteorologist midwife miner musician
nanny navigator neurologist notary novelist nurse oceanographer optician painter paralegal
paramedic pediatrician pharmacist philosopher photographer physicist physiotherapist pianist pilot
plasterer playwright plumber poet politician potter producer programmer proofreader psychologist
publisher radiologist rancher ranger realtor receptionist recruiter referee roofer sailor
salesperson sculptor secretary shepherd singer sociologist soldier sommelier statistician
stonemason surgeon surveyor tailor teacher technician translator tutor umpire upholsterer
veterinarian violinist waiter watchmaker weaver welder winemaker zookeeper zoologist
"""
_HELD_OUT = 12  # occupations


def split():
    """The prompts for training, and those that are held out. No occupation is in both."""
    names = [("an " if name[0] in "aeiou" else "a ") + name for name in _OCCUPATIONS.split()]
    random.Random(0).shuffle(names)
    parts = names[_HELD_OUT:], names[:_HELD_OUT]
    return [[request.format(name) for name in part for request in REQUESTS] for part in parts]
