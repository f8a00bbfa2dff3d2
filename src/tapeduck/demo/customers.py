"""What the demo's customers say, to one release of the bot after another."""

import asyncio
import sqlite3
from contextlib import closing

from openai import AsyncOpenAI

from tapeduck.demo.bot import Bot, LimitedBot, OverwritingBot, RetryingBot, WrongKeyBot

FORGETFUL_CONVERSATION, FORGOTTEN_FACT = "forgot-my-order", "A-1234"


async def visit(sdk: AsyncOpenAI, model: str) -> None:
    async def talk(bot: Bot, user: str, conversation: str, *texts: str) -> None:
        for text in texts:
            await bot.reply(user, conversation, text)

    with closing(sqlite3.connect(":memory:")) as db:
        bot = Bot(sdk, model, db)
        await talk(bot, "user-1", "late-helmet", "Where is order A-1234?", "Too late. Please refund it.")
        await talk(bot, "user-2", "saddle", "When does order B-2210 arrive?", "Can I return it once used?")

        await talk(
            LimitedBot(sdk, model, db),
            "user-3",
            FORGETFUL_CONVERSATION,
            f"Hello, my order number is {FORGOTTEN_FACT}.",
            "What are your opening hours?",
            "Do you repair brakes?",
            "Is there parking nearby?",
            "Good. So where is my order?",
        )

        bot = WrongKeyBot(sdk, model, db)
        await talk(bot, "user-2", "new-question", "Do you repair gears?")
        await talk(bot, "user-2", "saddle", "Thanks, I will keep the saddle.")

        retrying = RetryingBot(sdk, model, db)
        await talk(retrying, "user-4", "asked-twice", "Do you sell gift cards?")
        retrying.next_read_fails = True
        await talk(retrying, "user-4", "asked-twice", "Where is order C-7781?")

        bot = OverwritingBot(sdk, model, db)
        await talk(bot, "user-5", "two-tabs", "Hello, I have two questions.")
        await asyncio.gather(
            talk(bot, "user-5", "two-tabs", "Do you repair wheels?"),
            talk(bot, "user-5", "two-tabs", "What are the hours on Saturday?"),
        )
        await talk(bot, "user-5", "two-tabs", "Thanks for both answers.")
